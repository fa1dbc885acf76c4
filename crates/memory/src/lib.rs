//! Budgets, the planner and the page pool, as pure state machines.
