"""Every use of a private torch name, so that a new torch release is checked in one place."""
