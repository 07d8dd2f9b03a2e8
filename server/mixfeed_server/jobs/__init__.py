"""Jobs: what they are made of, what they have handed out, and how far they have been trained."""
