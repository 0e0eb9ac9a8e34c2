"""The config fields, and what joins the other packages to a trainer."""
