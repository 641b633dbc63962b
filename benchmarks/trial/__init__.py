"""How close --trial's predictions are to the step times of real runs, on shaped links."""
