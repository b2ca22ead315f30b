package scala.collection.immutable;

import java.util.NoSuchElementException;

/** A stub of Scala's empty list, which the hook loads by name. */
public final class Nil$ extends List {
    public static final Nil$ MODULE$ = new Nil$();

    private Nil$() {}

    @Override
    public Object head() {
        throw new NoSuchElementException("head of empty list");
    }

    @Override
    public List tail() {
        throw new NoSuchElementException("tail of empty list");
    }
}
