"""DiLoCo (Douillard et al., 2023) at four sites: python diloco.py [TEXT_FILE ...]"""

import sys

import texts
import torch
import transformers as hf

import flox

MODEL, SITES, STEPS, LENGTH = "EleutherAI/pythia-14m", 4, 50, 32
CONFIG = {"local_steps": STEPS, "batch_size": 1, "max_grad_norm": 1.0}
OUTER_STEP = flox.strategies.FedAvgM(learning_rate=0.8, momentum=0.65, nesterov=True)


def make_model():
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.nn.ModuleList([model.get_input_embeddings(), model.lm_head]).requires_grad_(False)
    return model


def make_trainer(steps, rate=6e-5):
    inner = {
        "optimizer_fn": lambda parameters: torch.optim.AdamW(parameters, rate, fused=True),
        "scheduler_fn": lambda adamw: hf.get_cosine_schedule_with_warmup(adamw, steps // 20, steps),
    }
    return flox.trainers.TorchTrainer(make_model, **inner, keep_optimizer=True, share_frozen=False)


def main(files=(), rounds=20):
    train, test = texts.mixed_rows(hf.AutoTokenizer.from_pretrained(MODEL), LENGTH, files)
    sites = [texts.make_site(f"sites/{n}", train[n::SITES], test) for n in range(SITES)]
    options = {"strategy": OUTER_STEP, "config": CONFIG, "test_data": (test[:256], test[:256])}
    controller = flox.Controller(sites, make_trainer(rounds * STEPS), **options)
    return controller.run(rounds, rounds_per_eval=5)


if __name__ == "__main__":
    print(f"Perplexity: {main(sys.argv[1:]).rounds[-1]['test_perplexity']:.1f}")
