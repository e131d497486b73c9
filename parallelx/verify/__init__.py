"""Records what ranks did, replays it on a plain model, compares and explains. It knows no job."""
