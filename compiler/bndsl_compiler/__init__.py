"""One front end (`check`) and two back ends (`exact`, `sampling`), joined by `ir`."""
