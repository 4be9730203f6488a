"""`distill` against a few lines of plain torch."""

import shutil

import pytest
import torch
import transformers

from rlsys import InputError
from rlsys.training.plan import make_plan
from tests import plain, tiny
from tests.local import LocalJob

CLASSES = len(tiny.TOKENS)


def padded(source, folder, classes):
    """The same model, with further random rows in its embeddings and its head."""
    model = plain.load(shutil.copytree(source, folder))
    model.resize_token_embeddings(classes, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


def reverse_kl(student, teacher, groups):
    """The mean over all sampled tokens, on the classes that are tokens."""
    divergences = []
    for segment in (trajectory.segments[0] for group in groups for trajectory in group.trajectories):
        tokens, positions = torch.tensor(segment.tokens[None]).long(), segment.steps["text"].positions
        ours = student(tokens).logits[0, positions, :CLASSES].log_softmax(-1)
        theirs = teacher(tokens.clamp(max=CLASSES - 1)).logits[0, positions, :CLASSES].log_softmax(-1).detach()
        divergences.append((ours.exp() * (ours - theirs)).sum(-1))
    return torch.cat(divergences).mean()


@pytest.mark.parametrize(
    "where",
    [
        "algorithm.reference.payload=logits",
        "algorithm.reference.payload=hidden",
        "cluster={learner: {zero_stage: 3}, reference: {on_learners: true}}",
    ],
)
@pytest.mark.parametrize("padding", [None, "teacher", "student"])
def test_its_loss_and_gradient_are_the_reverse_kl_from_any_teacher(configure, model, tmp_path, padding, where):
    folders = {"student": model(), "teacher": model("phi", hidden_size=48, num_hidden_layers=3)}
    given = folders | ({padding: padded(folders[padding], tmp_path / "padded", CLASSES + 16)} if padding else {})
    config = configure(
        f"model.path={given['student']}",
        f"algorithm={{name: distill, reference: {{model: {given['teacher']}}}}}",
        *("rewards=[]", "rollout.group_size=1", "optimizer.max_grad_norm=0", where),
    )
    job = LocalJob(make_plan(config).config)
    groups = job.rollout.generate(tiny.requests(4))
    metrics, _ = job.train(groups, [[0.0]] * 4)
    student = plain.load(given["student"])
    loss = reverse_kl(student, plain.load(folders["teacher"]), groups)
    loss.backward()
    assert metrics["loss/total"] == pytest.approx(loss.item(), rel=1e-4) and loss > 0.1
    state = job.state()
    for name, parameter in student.named_parameters():
        torch.testing.assert_close(state[f"policy.model.{name}", "exp_avg"], 0.1 * parameter.grad, rtol=1e-3, atol=1e-6)


def test_a_teacher_with_another_vocabulary_is_refused_with_the_first_token_that_differs(configure, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "teacher")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"g":', '"x":'))
    assert "x" in transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    with pytest.raises(InputError, match=r"algorithm.reference.model: its token 9 is 'x', and the policy's is 'g'"):
        make_plan(configure(f"algorithm={{name: distill, reference: {{model: {folder}}}}}"))
    with pytest.raises(InputError, match="distill needs the teacher"):
        configure("algorithm.name=distill")
