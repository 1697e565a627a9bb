"""The HTTP API, the Label Studio back end and the labelling page. They need the `serve` extra."""
