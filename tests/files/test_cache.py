from ferrule.system.cache import SizedCache


def test_the_least_recently_used_values_make_room():
    cache = SizedCache(10)
    cache.put("a", "old", 4)
    cache.put("a", "first", 4)
    cache.put("b", "second", 4)
    assert cache.get("a") == "first"
    cache.put("c", "third", 4)
    assert [cache.get(key) for key in "abc"] == ["first", None, "third"]
    cache.put("d", "too large", 11)
    assert cache.get("d") is None
