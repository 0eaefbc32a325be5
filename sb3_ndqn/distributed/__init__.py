"""Work on Ray: actors that play for one learner, and sweeps and searches of whole runs."""
