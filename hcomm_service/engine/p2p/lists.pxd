# Doubly linked lists whose nodes lie inside their items, so that adding and removing never allocate or search.
# A list is a ring through one node that has no item.

cdef struct Node:
    Node* next
    Node* previous
    void* item


cdef inline void init_list(Node* head) noexcept nogil:
    head.next, head.previous, head.item = head, head, NULL


cdef inline void* first(const Node* head) noexcept nogil:
    """Returns the first item, or NULL if the list is empty."""
    return head.next.item


cdef inline void append(Node* head, Node* node, void* item) noexcept nogil:
    node.next, node.previous, node.item = head, head.previous, item
    head.previous.next = node
    head.previous = node


cdef inline void remove(Node* node) noexcept nogil:
    """Removes a node from whichever list it is in, if any. A node that is in none has no `next`."""
    if node.next:
        node.previous.next, node.next.previous = node.next, node.previous
        node.next = NULL


cdef inline void* pop(Node* head) noexcept nogil:
    cdef void* item = head.next.item
    if item:
        remove(head.next)
    return item
