"""Config Connector and Pulumi files to descriptions, and back."""
