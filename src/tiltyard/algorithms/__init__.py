"""The trainers. They know no process, socket or file."""
