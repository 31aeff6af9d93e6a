"""The caller's side: actors, handles, pools and graphs."""
