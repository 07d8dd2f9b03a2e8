"""DataBatcher: the server's schedules over a user's own iterators, in process."""
