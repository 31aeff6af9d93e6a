"""The Ray backend. Nothing else imports Ray."""
