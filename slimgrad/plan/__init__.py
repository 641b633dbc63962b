"""Will compression help? ``python -m slimgrad.plan`` predicts step time and memory."""
