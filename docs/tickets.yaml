# The tutorial's model and data. The tickets are model-written and model-labelled.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name_or_path: docs/tickets.csv
prompt_field: [Subject, Text]
response_field: Team
system: "Name the team for this ticket: account, billing, bug or shipping."
validation_split: 0.3
max_new_tokens: 8
