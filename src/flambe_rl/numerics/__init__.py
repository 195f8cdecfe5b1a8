"""General numerical routines, with no knowledge of MDPs."""
