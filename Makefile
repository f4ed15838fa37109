PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo
DEMO_STEPS := 1000

.PHONY: demo test test-full lint bench

demo: .venv/installed-plot
	mkdir -p $(DEMO)
	$(BIN)/python -c "from pydoc_data.topics import topics; \
		open('$(DEMO)/topics.txt', 'w', encoding='utf-8').write('\n'.join(topics.values()))"
	$(BIN)/gradloom train $(DEMO)/topics.txt --out $(DEMO) --overwrite \
		--lr 0.004 --steps $(DEMO_STEPS) --decay-steps $(DEMO_STEPS)

test: .venv/installed-dev
	$(BIN)/pytest -n auto

test-full: .venv/installed-dev
	$(BIN)/pytest -n auto --full

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that pip runs again only when the dependencies change.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
