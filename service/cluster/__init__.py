"""The app on Ray Serve, which takes the supervisor's place. Only this package imports Ray."""
