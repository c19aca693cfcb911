"""Short lessons, as slides. Every figure, and every correct answer, is computed from the data that a slide shows.

deck.py lists the lessons and renders them, and topics/ has a module for each. slides.py, diagrams.py and knobs.py
define what a slide can hold. The scripts are in web/lesson/.
"""
