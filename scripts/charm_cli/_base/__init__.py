"""What every command takes and gives: flags, tables, JSON and a user's mistakes."""
