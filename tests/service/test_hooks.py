from ferrule import Skill, allow, deny
from ferrule.testing import Client


async def test_an_after_hook_lets_a_result_pass_with_allow_and_withholds_it_with_deny():
    skill = Skill("echo")

    @skill.tool
    def echo(text: str) -> str:
        return text

    def check(call, result):
        return deny("it is rude") if result.text == "boo" else allow()

    async with Client(skill, after=[check]) as client:
        assert (await client.call("echo", text="hello")).text == "hello"
        assert (await client.call("echo", text="boo")).refused
