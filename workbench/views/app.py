"""The script that Streamlit runs. It never imports torch: every run is a worker process."""

from lanework.workbench.views.frame import show_app

show_app()
