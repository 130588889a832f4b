"""The peers' whole commands: the shortest script that a user of each would write."""

import sys
from itertools import islice


def llama(source: str, prompt: str, new_tokens: int, temperature: float, top_k: int, threads: int) -> str:
    from llama_cpp import Llama

    model = Llama(source, n_threads=threads, n_threads_batch=threads, verbose=False)
    prompt_tokens = model.tokenize(prompt.encode(), add_bos=False)
    tokens = model.generate(prompt_tokens, temp=temperature, top_k=top_k, top_p=1, min_p=0)
    return prompt + model.detokenize(list(islice(tokens, new_tokens))).decode(errors="replace")


def huggingface(
    source: str, prompt: str, new_tokens: int, temperature: float, top_k: int, threads: int
) -> str:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": top_k, "eos_token_id": None}
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=new_tokens, **sampling)
    return tokenizer.decode(tokens[0])


if __name__ == "__main__":
    peer, source, prompt, new_tokens, temperature, top_k, threads = sys.argv[1:]
    generate = {"llama": llama, "huggingface": huggingface}[peer]
    print(generate(source, prompt, int(new_tokens), float(temperature), int(top_k), int(threads)))
