"""Chat templates with the habits of four families' own, in few words."""

# As Qwen3's: reasoning is kept after the last question only, and a last answer always has some.
QWEN = """
{%- set asked = namespace(last=-1) %}
{%- for m in messages if m.role == "user" %}{% set asked.last = messages.index(m) %}{% endfor %}
{%- if tools %}<go>tools {{ tools | tojson }}<stop>{% endif %}
{%- for m in messages %}
  {%- set words = m.content | default("") %}
  {%- if m.role == "assistant" %}
    {%- set before, _, words = words.rpartition("</think>") %}
    {%- set thought = m.reasoning_content | default(before.removeprefix("<think>")) %}
    {{- "<go>assistant:" }}
    {%- if loop.index0 > asked.last and (thought or loop.last) %}
      {{- "<think>" + thought + "</think>" }}
    {%- endif %}
    {{- words }}
    {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}
    {{- "<stop>\\n" }}
  {%- elif m.role in ("system", "user", "tool") %}
    {{- "<go>" + m.role + ":" + words + "<stop>\\n" }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<go>assistant:{% endif %}"""

# As Llama 3.2's: today's date, any role, no reasoning, and a call in place of its turn's words.
LLAMA = """
{{- bos_token }}<go>date {{ strftime_now("%d %b %Y") }}
{%- if tools is not none %} {{ tools | tojson(indent=1) }}{% endif %}<stop>
{%- for m in messages %}<go>{{ m.role }}:
  {%- if "tool_calls" in m %}
    {{- m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}
  {%- else %}
    {{- m.content | tojson if m.role == "tool" else m.content | trim }}
  {%- endif %}<stop>
{%- endfor %}
{%- if add_generation_prompt %}<go>assistant:{% endif %}"""

# As Mistral-Nemo's: no header for answers, the system message only in a question that comes last,
# the tools before the last question, and ids of 9 characters.
MISTRAL = """
{%- set questions = messages | selectattr("role", "eq", "user") | list %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == "user" %}
    {{- tools | tojson if tools and m == questions[-1] }}[Q]
    {{- messages[0].content + "|" if loop.last and messages[0].role == "system" }}
    {{- m.content }}[/Q]
  {%- elif m.role == "tool" %}
    {{- "[R]" + m.tool_call_id + m.content }}[/R]
  {%- elif m.role == "assistant" %}
    {%- for call in m.tool_calls %}
      {{- raise_exception("bad id") if call.id | length != 9 }}[C]{{ call.function | tojson }}
      {{- call.id }}
    {%- else %}
      {{- m.content }}
    {%- endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}"""

# As Gemma's: the system message within the first question, roles in turn, and no tools.
GEMMA = """
{%- set opening = messages[0].content + "|" if messages[0].role == "system" else "" %}
{{- bos_token }}
{%- for m in messages[1 if opening else 0:] %}
  {{- raise_exception("roles must take turns") if (m.role == "user") != (loop.index is odd) }}
  {{- "<go>" + m.role.replace("assistant", "model") + ":" + opening * loop.first }}
  {{- m.content | trim + "<stop>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<go>model:{% endif %}"""
