"""From statements to kernels, stages and a plan of their memory."""
