"""Results for people: rankings, spreadsheets and the HTML page."""
