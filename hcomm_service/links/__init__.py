"""Links carry frames between two ranks: shm, tcp and grpc, behind one interface."""
