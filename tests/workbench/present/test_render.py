from lanework.workbench.present.render import _whole_flags


def test_a_flag_stays_on_one_line_and_the_rest_is_escaped():
    shown = _whole_flags("<b> a--b (--in-flight)")
    assert shown == '&lt;b&gt; a--b (<span class="lw-flag">--in-flight</span>)'
