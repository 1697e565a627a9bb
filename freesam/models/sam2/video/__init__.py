"""SAM 2 on video: what an object remembers, and the networks that read and write that memory."""
