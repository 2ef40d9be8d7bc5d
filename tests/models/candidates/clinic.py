"""Generates a model-written corpus for a clinic's booking bot, with every type of slot and canonical labels."""

import datetime
import json
import random

SYMPTOMS = ["cough", "fever", "rash", "headache", "sore throat", "back pain", "nausea"]
SCHEMA = {
    "slots": {
        "date": {"type": "date"},
        "time": {"type": "time", "minimum": "07:00", "maximum": "17:30"},
        "patients": {"type": "integer", "minimum": 1, "maximum": 5},
        "email": {"type": "email"},
        "phone": {"type": "phone"},
        "insured": {"type": "boolean"},
        "member id": {"pattern": "[A-Z]{2}-\\d{4}"},
        "doctor": {"values": ["dentist", "dermatologist", "pediatrician", "surgeon"]},
        "symptoms": {"values": SYMPTOMS, "multiple": True},
    }
}
QUESTIONS = {
    "date": "which day?",
    "time": "what time?",
    "patients": "how many patients?",
    "email": "your email?",
    "phone": "your phone number?",
    "insured": "are you insured?",
    "member id": "your member id?",
    "doctor": "which doctor?",
    "symptoms": "what are your symptoms?",
}
PHRASES = {
    "date": ["book it for {}", "can i come {}", "{} works"],
    "time": ["at {}", "around {} please", "make it {}"],
    "patients": ["for {} people", "there are {} of us", "{} patients"],
    "email": ["my email is {}", "write to {}"],
    "phone": ["my number is {}", "call me on {}"],
    "member id": ["my id is {}", "member id {}"],
    "doctor": ["i need a {}", "can i see the {}", "a {} please"],
    "symptoms": ["i have {}", "also {}", "and {} too"],
}


def sample_value(slot, now, rng):
    """Returns a text and its label."""
    name = "".join(rng.choices(["ka", "lo", "mir", "den", "su"], k=3))
    match slot:
        case "date":
            date = now.date() + datetime.timedelta(days := rng.randint(1, 6))
            return rng.choice(["tomorrow" if days == 1 else f"{date:%A}", f"{date:%B} {date.day}"]), str(date)
        case "time":
            hour = rng.randint(8, 16)
            texts = {f"{hour}:15": "15", f"{hour % 12 or 12} {'am' if hour < 12 else 'pm'}": "00"}
            text, minute = rng.choice(list(texts.items()))
            return text, f"{hour:02}:{minute}"
        case "patients":
            count = rng.randint(1, 5)
            return rng.choice([str(count), ["one", "two", "three", "four", "five"][count - 1]]), str(count)
        case "phone":
            return f"303 555 01{(digits := rng.randint(10, 99))}", f"30355501{digits}"
        case "insured":
            return rng.choice([("yes", "true"), ("yes i am", "true"), ("no", "false"), ("no i am not", "false")])
        case "symptoms":
            items = rng.sample(SYMPTOMS, rng.choice([1, 1, 2, 3]))
            return rng.choice([" and ", ", "]).join(items), items
    texts = {"email": f"{name}@example.com", "member id": f"{name[:2].upper()}-{rng.randint(1000, 9999)}"}
    return (texts.get(slot) or rng.choice(SCHEMA["slots"][slot]["values"]),) * 2


def generate_turns(rng):
    now, state = datetime.datetime(2027, rng.randint(1, 12), rng.randint(1, 28), 9), {}
    for slot in [*rng.sample(list(QUESTIONS), 4), "symptoms", "symptoms"]:
        text, label = sample_value(slot, now, rng)
        is_answer = slot == "insured" or (slot not in state and rng.random() < 0.5)
        user = (
            text if slot == "insured" or (is_answer and rng.random() < 0.6) else rng.choice(PHRASES[slot]).format(text)
        )
        if slot == "symptoms":
            items = state.get(slot, [])
            edit = rng.choice(["add", "add", "remove", "replace", "clear"]) if items else "add"
            if edit == "remove":
                user = rng.choice(["no {} after all", "remove the {}", "the {} is gone"]).format(
                    item := rng.choice(items)
                )
                label = [other for other in items if other != item]
            elif edit == "clear":
                user, label = rng.choice(["forget the symptoms", "i feel fine now"]), []
            elif edit == "replace":
                user = rng.choice(["actually only {}", "just {} instead"]).format(text)
            else:
                label = list(dict.fromkeys(items + label))
        elif not is_answer and (other := rng.choice(["date", "time", "patients"])) != slot and rng.random() < 0.5:
            text, state[other] = sample_value(other, now, rng)
            user += ", " + rng.choice(PHRASES[other]).format(text)
        state[slot] = label
        yield {
            "system": QUESTIONS[slot] if is_answer else "anything else?",
            "user": user,
            "now": str(now),
            "state": dict(state),
        }
    user = rng.choice(["thanks", "that is all", "no thanks"])
    yield {"system": "anything else?", "user": user, "now": str(now), "state": state}


def write_corpus(directory, dialogue_counts):
    rng = random.Random(0)
    (directory / "schema.json").write_text(json.dumps(SCHEMA))
    for split, count in dialogue_counts.items():
        lines = [json.dumps({"id": f"{split}{index}", "turns": list(generate_turns(rng))}) for index in range(count)]
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
