"""What the readers of chats, pairs and labelled tables share."""
