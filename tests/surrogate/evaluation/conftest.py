import pytest
from hdcc.compiler import compile_mesh

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)


@pytest.fixture(scope="session")
def files(tiny_mesh, tmp_path_factory):
    """`1-1.hdc`, `1-1.npz` and so on."""
    folder = tmp_path_factory.mktemp("meshes")
    for first, last in [(1, 1), (2, 2), (4, 5)]:
        mesh = tiny_mesh((first, last), seed=first)
        mesh.save(folder / f"{first}-{last}.npz")
        compile_mesh(mesh).save(folder / f"{first}-{last}.hdc")
    return folder


@pytest.fixture(scope="session")
def chat_folder(tiny_folder, tmp_path_factory):
    """The tiny Llama with a chat template, and with stop tokens enough that some replies end."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("models") / "tiny-chat"
    model = AutoModelForCausalLM.from_pretrained(tiny_folder())
    model.generation_config.eos_token_id = [2, *range(40, 52)]
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_folder(), chat_template=TEMPLATE).save_pretrained(folder)
    return folder
