"""The demos: short stories told on a sandbox. They only submit jobs and change nodes; every decision is rota's."""
