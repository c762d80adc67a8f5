"""From a --data source to rows. `sources` recognises the layout, and the other files read one each."""
