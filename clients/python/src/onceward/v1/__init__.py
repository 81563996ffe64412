"""The API's messages, generated from its proto files."""
