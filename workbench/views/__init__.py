"""The Streamlit pages. They hold layout only: numbers come from the engine, and figures from `present`."""
