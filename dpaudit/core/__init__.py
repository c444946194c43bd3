"""What every feature shares. Each job has one mechanism here."""
