"""reconfiguration"""
