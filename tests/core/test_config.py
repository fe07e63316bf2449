import pytest

from scr.config import InvalidInputError, Options, Settings


def test_defaults_are_the_documented_ones():
    settings = Settings.load()
    assert (settings.max_spans, settings.min_span_tokens) == (64, 16)
    assert (settings.repair_tokens, settings.tail_tokens) == (48, 16)


@pytest.mark.parametrize(
    ("variable", "value", "flag"),
    [
        ("SCR_MAX_SPANS", "65", "--scr-max-spans"),
        ("SCR_TAIL_TOKENS", "0", "--scr-tail-tokens"),
        ("SCR_SESSION_TTL", "nan", "--scr-session-ttl"),
        ("SCR_POOL_FRACTION", "half", "--scr-pool-fraction"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value, flag):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidInputError, match=f"{flag} .{variable}. is '{value}'"):
        Settings.load()


def test_a_flag_comes_before_its_variable_and_either_fixes_the_repair(monkeypatch):
    assert Settings.load().sizes_repair
    monkeypatch.setenv("SCR_REPAIR_TOKENS", "48")
    assert not Settings.load().sizes_repair
    assert Settings.load(repair_tokens="7").repair_tokens == 7


def test_options_override_settings_even_with_zero():
    settings = Options.parse({"repair_tokens": 0}).override(Settings(max_spans=2))
    assert (settings.repair_tokens, settings.max_spans) == (0, 2)


def test_an_unknown_key_is_named_harmlessly():
    with pytest.raises(InvalidInputError, match=r"scr\.a\\nb: unknown key"):
        Options.parse({"a\nb": 1})
