"""Run a function on several real processes: the launcher, its fork server, and the life of one rank."""
