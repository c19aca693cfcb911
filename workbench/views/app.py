"""The script that Streamlit runs. It never imports torch, because every run trains in a worker process."""

from lanework.workbench.views.frame import show_app

show_app()
