"""The values and utterance templates of the quick-start corpus. All of them are model-written."""

from typing import NamedTuple


class Phrasings(NamedTuple):
    """Alternative templates, separated by "|". All splits sample from `common`; `dev` and `test` are held out."""

    common: str
    dev: str = ""
    test: str = ""


_FOODS = "thai chinese indian italian french greek japanese korean lebanese mexican spanish turkish"
VALUES = {
    "food": {food: Phrasings(food) for food in _FOODS.split()},
    "area": {
        "centre": Phrasings("centre|centre|center|middle"),
        **{side: Phrasings(side) for side in ("north", "south", "east", "west")},
    },
    "price range": {
        "cheap": Phrasings("cheap|cheap|inexpensive|budget|affordable"),
        "moderate": Phrasings("moderate|moderately priced|mid-range|reasonably priced"),
        "expensive": Phrasings("expensive|expensive|upscale|fancy|high-end"),
    },
}
REQUESTABLE = {
    "phone": Phrasings(
        "their number|the number|the phone number|their phone|the telephone number|a number to call",
        "their contact number",
        "a phone number for them",
    ),
    "address": Phrasings("the address|their address|the street address|directions", "the exact address", "an address"),
    "postcode": Phrasings("the postcode|their postcode|the postal code|the zip code", "its postcode", "their zip code"),
    "hours": Phrasings("the opening hours|their hours|the opening times", "their opening times", "the business hours"),
}

# User utterances. A phrase such as "cheap thai food in the north" is built first, and then fills an `INFORM` template.
NOUN = Phrasings("food|food|food|restaurants|places|cuisine|dining", "cooking", "meals")
IN_AREA = Phrasings(
    "in the {}|in the {} of town|on the {} side|in the {} part of town|near the {}|somewhere in the {}",
    "around the {} of the city",
    "over in the {} district",
)
INFORM = Phrasings(
    "{}|{}|{}|{} please|I'm looking for {}|I want {}|Can you find me {}?|Hi, I'd like {}|We are after {}"
    "|Do you know of any {}?|Help me find {}|I feel like {} tonight|Show me {}|Hello! Any {}?",
    "My sister keeps asking for {}|Got anything by way of {}?|I was hoping for {}",
    "We'd love to try {}|Could you recommend {}?|It has to be {}",
)
ANSWER = Phrasings(
    "{}|{}|{} please|{}, I think|Let's say {}|{} would be good|I'd prefer {}|Make it {}|Hmm, {}",
    "Probably {}|{} sounds nice",
    "I'll go with {}|{}, if possible",
)
DONTCARE_ANSWER = Phrasings(
    "I don't care|It doesn't matter|Any|Anything is fine|No preference|I don't mind|Whatever you have|Any will do",
    "I really don't mind at all|Anything goes",
    "That doesn't matter to me|I have no real preference",
)
DONTCARE_WITH_SLOT = Phrasings(
    "any {} is fine|I don't care about the {}|the {} doesn't matter|any {}|I don't mind which {}",
    "no preference on {}",
    "any {} will do for us",
)
SLOT_NAMES = {
    "food": Phrasings("kind of food|cuisine|type of food"),
    "area": Phrasings("area|part of town|location"),
    "price range": Phrasings("price|price range|cost"),
}
CHANGE = Phrasings(
    "How about {new}?|What about {new} instead?|Actually, make that {new}|Let's try {new}|Sorry, I meant {new}"
    "|Not {old}, {new}|{new} rather than {old}|Forget {old}, I want {new}|I've changed my mind: {new}",
    "On second thought, {new}|I want {new}, not {old}",
    "Could we switch to {new}?|Forget about {old} and try {new}",
)
YES = Phrasings("Yes|Yes please|That's right|Sure|Yeah|Correct|Sounds good|OK", "Yes, exactly", "Sure, why not")
NO = Phrasings("No|No thanks|Nope|Not really|No, that's wrong|I'd rather not", "No, not that", "Definitely not")
NO_BUT = Phrasings("No, {}|No, I want {}|Nope, {} please|No, I'd prefer {}", "No no, make it {}", "Not quite, {}")
ASK = Phrasings(
    "What is {}?|Can I have {}?|{} please|{}|Could you give me {}?|I need {}|Great, tell me {}|Thanks, and {}?",
    "Do you happen to have {}?|Please send me {}",
    "May I get {}?|I'd like to know {}",
)
AND_ASK = Phrasings("and {}|and {}|and I need {}|and give me {}|with {}|plus {}", "along with {}", "and also {}")
SMALL_TALK = Phrasings(
    "Hello|Hi there|How are you?|One moment|Let me think|It's my birthday|I'm so hungry|Sorry, say that again?"
    "|Are you a robot?|Lovely weather today|My friend is visiting",
    "Hang on, someone is at the door|What a long day",
    "Good evening to you|Wait, I'm parking the car",
)
BYE = Phrasings(
    "Thanks, bye|Thank you|That's all|Goodbye|No, that is everything|Perfect, thanks|Great, see you",
    "Cheers, that was helpful",
    "Nothing else, have a nice day",
)

# System utterances.
WELCOME = Phrasings("Hello, how can I help?|Welcome! I can find you a restaurant.|Good to see you.")
REQUEST = {
    "food": Phrasings("What are you after?|What kind of food would you like?|Which cuisine?"),
    "area": Phrasings("Which part of town?|Where would you like to eat?|Do you have an area in mind?"),
    "price range": Phrasings("What price range?|How much would you like to spend?|What is your budget?"),
}
CONFIRM = Phrasings("Did you say {}?|Would {} suit you?|Shall I look for {}?")
OFFER = Phrasings("{} matches that.|How about {}?|I recommend {}.")
RESTAURANT = Phrasings("The Copper Pot|Lantern House|Two Spoons|The Quiet Fig|Marlow's Table")
NO_MATCH = Phrasings("Sorry, I found nothing for {}.|I have no match for {}. Something else?")
REQUEST_MORE = Phrasings("I have sent that to you. Anything else?|It's on your screen now.|Done. Can I help with more?")
