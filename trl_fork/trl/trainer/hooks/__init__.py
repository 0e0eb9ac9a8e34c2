"""Where our modules meet the trainers: the mixins and decorators that upstream's files name."""
