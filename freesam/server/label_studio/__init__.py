"""Label Studio's ML back-end protocol: its clicks and boxes to brush masks."""
