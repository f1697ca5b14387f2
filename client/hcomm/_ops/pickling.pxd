cpdef pickled(obj, str name)
cpdef unpickled(data, apart, sender)
