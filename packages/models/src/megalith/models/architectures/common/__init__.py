"""What the architectures' files share."""
