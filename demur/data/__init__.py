"""What `--data` names: folders, tables, arrays, and captures with their labels."""
