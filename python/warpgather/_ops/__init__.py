"""A module for each operator: its public function, its passes and its shapes."""
