"""The text on which a GGUF file is compared with its export. Editing it changes stored figures."""

TEXT = """\
The ferry to the northern islands leaves twice a day in summer, and only when the weather allows \
in winter. Most of its passengers are people who live there: teachers, a nurse, and children on \
their way home from school. Visitors tend to stand on deck until the harbour is out of sight, \
and then go below to look for something warm to drink.

Customer: I ordered a lamp on 14 March, and it still hasn't arrived. Can you tell me where it is?
Agent: I'm sorry about the delay. Your parcel left our warehouse yesterday, and should reach you \
within three working days. If it doesn't, we will send another or refund the $49.90 that you paid.

Water expands when it freezes, because its molecules settle into an open lattice that takes up \
more room than the liquid. That is why ice floats, and why a lake freezes from the top down, so \
that fish can live through the winter beneath it.

def average(numbers):
    if not numbers:
        raise ValueError("the list is empty")
    return sum(numbers) / len(numbers)

Question: A train covers 180 kilometres in 2 hours. How far does it go in 5 hours?
Answer: Its speed is 180 / 2 = 90 kilometres an hour, so it goes 90 * 5 = 450 kilometres.

To reset your password:
1. Open the settings page, and choose "Account".
2. Enter the code that we sent to your phone.
3. Choose a new password of at least twelve characters.

Le café ouvre à sept heures. Die Brücke ist seit gestern gesperrt. 今天天气很好。"""

CONVERSATION = [
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "content": "It left our warehouse yesterday."},
    {"role": "user", "content": "When will it arrive?"},
]
