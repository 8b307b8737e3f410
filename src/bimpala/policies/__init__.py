"""What any network must do to be played, trained and analysed."""
