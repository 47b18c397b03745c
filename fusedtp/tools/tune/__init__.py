"""`python -m fusedtp tune`: measures the hardware, and stores the fastest schedules."""
